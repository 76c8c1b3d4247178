"""A made-up trace with the usual traits of real ones: a few heavy users, bursts, and generous limits."""

import math
import random

from tycoon_core.errors import InvalidInput
from tycoon_sim.model import Job
from tycoon_sim.traces.trace import Pool, Trace, pooled

MAX_JOBS = 200_000
_JOBS = 3000
_CORES = 128
_USERS = 40
_LOAD = 0.9
_WIDTHS = {1: 30, 2: 12, 4: 18, 8: 16, 16: 13, 32: 8, 64: 3}
_LIMITS_S = (600, 1800, 3600, 4 * 3600, 12 * 3600, 24 * 3600, 48 * 3600)
_HOUR_WEIGHTS = [1] * 8 + [4] * 10 + [2] * 6


def user_weights(count: int) -> list[float]:
    """How often each user submits, by Zipf's law."""
    return [1 / rank for rank in range(1, count + 1)]


def generate(seed: int = 1, count: int | None = None, pool: Pool | None = None) -> Trace:
    """The jobs are the same whatever the `pool`, and hold no memory or cards."""
    if count is not None and count > MAX_JOBS:
        raise InvalidInput(f"At most {MAX_JOBS:,} jobs can be generated.")
    draw = random.Random(f"trace {seed}")
    usual_log_s = [draw.gauss(math.log(1500), 1) for _ in range(_USERS)]
    bursts: list[list[Job]] = []
    left = count or _JOBS
    while left > 0:
        [user] = draw.choices(range(_USERS), user_weights(_USERS))
        [cpus] = draw.choices([*_WIDTHS], [*_WIDTHS.values()])
        log_s = draw.gauss(usual_log_s[user], 1.5)
        burst = []
        for at in range(min(left, 30, int(draw.paretovariate(1.3)))):
            run_s = min(_LIMITS_S[-1], 1 + round(draw.lognormvariate(log_s, 0.5)))
            padded_s = run_s * draw.uniform(1, 5)
            limit_s = next((limit for limit in _LIMITS_S if limit >= padded_s), _LIMITS_S[-1])
            burst.append(Job(f"user{user + 1}", 20 * at, run_s, cpus, limit_s))
        bursts.append(burst)
        left -= len(burst)
    span_s = sum(job.run_s * job.cpus for burst in bursts for job in burst) / (_CORES * _LOAD)
    hours = range(math.ceil(span_s / 3600))
    starts = draw.choices(hours, [_HOUR_WEIGHTS[hour % 24] for hour in hours], k=len(bursts))
    jobs: list[Job] = []
    for hour, burst in zip(starts, bursts, strict=True):
        start_s = 3600 * hour + draw.randrange(3600)
        jobs += (job._replace(submit_s=start_s + job.submit_s) for job in burst)
    pool = (pool or Pool()).checked()
    host, _ = pooled(pool._replace(cores=pool.cores or _CORES), [])
    notes = [f"The jobs are made up, from seed {seed}. Name a trace to replay real ones."]
    return Trace("generated", "generated", [host], dict(enumerate(jobs, 1)), notes=notes)
