"""One job, as the keeper holds it."""

from dataclasses import dataclass, field
from functools import partial

from tycoon_hostagent import logfile
from tycoon_hostagent.keeper.batch import Batch
from tycoon_hostagent.keeper.inlet import Inlet
from tycoon_hostagent.keeper.protocol import Fate


@dataclass(eq=False)
class KeptJob:
    fate: Fate
    log: logfile.Writer = field(default_factory=partial(logfile.Writer, "", 0))
    last_words_end: int = 0
    script_folder: str = ""
    signalled: bool = False
    """The agent may stop it with SIGSTOP."""
    thaw_files: dict[str, str] = field(default_factory=dict)
    control: int | None = None
    pipes: set[int] = field(default_factory=set)
    watched: bool = False
    inlet: Inlet | None = None
    batch: Batch | None = None
