"""The child process that downloads a checkpoint and reports its manifest to the runtime, without converting it."""

import sys
from dataclasses import asdict

from treespec.utils.subprocesses import report, reporting, unwind_when_terminated
from treespec_export.steps.sources import read_source

if __name__ == "__main__":
    unwind_when_terminated()
    with reporting() as progress:
        report(result=asdict(read_source(sys.argv[1], None, "int4", None, progress).manifest))
