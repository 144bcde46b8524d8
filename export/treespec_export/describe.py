"""The child process that reports on a checkpoint to the runtime, without converting it.

It downloads the checkpoint and reports its manifest. With --preview, it fetches no weights and reports a `Description`.
"""

import sys
from dataclasses import asdict

from treespec.utils.subprocesses import report, reporting, unwind_when_terminated
from treespec_export.steps.sources import read_source

if __name__ == "__main__":
    unwind_when_terminated()
    with reporting() as progress:
        if sys.argv[2:] == ["--preview"]:
            from treespec_export.steps.preview import preview  # imported late, since it is slow to import

            report(result=asdict(preview(sys.argv[1])))
        else:
            report(result=asdict(read_source(sys.argv[1], None, None, None, progress).manifest))
