"""The small file beside a job's durable checkpoints that says which of its local checkpoints count.

A host's own disk cannot know: while it was away, the job may have been started afresh, or from an older checkpoint.
No clock is compared, since hosts and stores disagree about the time.
"""

import contextlib
import hashlib
import json
import os
from typing import NamedTuple

from lightning_tp_ckpt._storage import commit
from lightning_tp_ckpt._storage import filesystems as fs
from lightning_tp_ckpt._storage.targets import open_output

NAME = "local_checkpoint.json"


class RunRecord(NamedTuple):
    run: str
    durable: str | None
    """The fingerprint of the durable checkpoint that "last" stood for, when the run last looked."""
    after: int
    """How many local saves the run had made when that one was taken."""

    def is_newer(self, number: int, durable: str | None) -> bool:
        """Tells whether the run's local save of this number goes before the durable checkpoint that is there now.

        One that the run does not know of was saved as it ended, or was put there by someone who wants it resumed.
        """
        return durable is None or (durable == self.durable and number > self.after)


def job_of(folder: str) -> str:
    """Returns the name by which local checkpoints refer to the folder of their job's durable ones."""
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]


def read(folder: str) -> RunRecord | None:
    """Returns `None` if there is no record, or none that makes sense. A failure of the storage is raised."""
    filesystem, path = fs.resolve(os.path.join(folder, NAME))
    if fs.file_type(filesystem, path := commit.readable(filesystem, path)) == "file":
        data = fs.read_small(filesystem, path)
        with contextlib.suppress(ValueError, TypeError):
            record = RunRecord(**json.loads(data))
            return record._replace(after=int(record.after))
    return None


def write(folder: str, record: RunRecord) -> None:
    data = json.dumps(record._asdict()).encode()
    with open_output(os.path.join(folder, NAME), len(data)).completing() as output:
        output.write(data)
