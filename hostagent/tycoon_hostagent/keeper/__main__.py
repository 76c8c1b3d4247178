import resource
import sys

if __name__ == "__main__":
    for job_files in map(int, sys.argv[2:]):  # Before the import, which notes the limit that jobs get.
        resource.setrlimit(resource.RLIMIT_NOFILE, (job_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    from tycoon_hostagent.keeper.process import main

    main(int(sys.argv[1]))
