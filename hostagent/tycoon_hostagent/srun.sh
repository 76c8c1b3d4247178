#!/bin/sh
# Stands in for Slurm's srun in a script that runs once on each node, so it starts one task on each.

refuse() {
    echo "srun: Tycoon cannot honour $1, so the job ends here." >&2
    kill -TERM 0  # Or a script without `set -e` would go on, and succeed without its work.
    exit 2
}

nodes=${SLURM_NNODES:-1}
tasks=$((nodes * ${TYCOON_TASKS_PER_NODE:-1}))
while [ "${1#-}" != "$1" ]; do
    option=$1
    shift
    case $option in
        --) break ;;
        -[ulKvQ] | -K[01] | --unbuffered | --label | --verbose | --quiet | --exact | --overlap) continue ;;
        --exclusive* | --kill-on-bad-exit*) continue ;;
        --*=*) value=${option#*=} option=${option%%=*} ;;
        -[!-]?*) value=${option#??} option=${option%"$value"} ;;
        *) value=$1; [ $# = 0 ] || shift ;;
    esac
    case $option in
        -n | --ntasks) tasks=$value ;;
        --ntasks-per-node) [ "$value" = 1 ] || refuse "$option $value"; tasks=$nodes ;;
        -N | --nodes) [ "$value" = "$nodes" ] || refuse "$option $value in a job of $nodes nodes" ;;
        -D | --chdir) cd "$value" || refuse "$option $value" ;;
        --export) [ "$value" = ALL ] || refuse "$option $value" ;;
        --mpi) [ "$value" = none ] || [ "$nodes" = 1 ] || refuse "$option $value" ;;
        -[cGJt] | --cpus-per-* | --cpu[-_]bind | --gpu* | --gres | --hint | --job-name | --mem* | --time) ;;
        *) refuse "$option" ;;
    esac
done
[ "$tasks" = "$nodes" ] || refuse "$tasks tasks: it starts one on each of the job's $nodes nodes"
exec "$@"
