"""`tests/faulty_train.py`, which here idles only briefly at a place where starts have died."""

import runpy

from asr_core.run import crashes
from tests.support import ROOT

crashes._IDLE_SECONDS = (0.1, 0.1)

if __name__ == "__main__":
    runpy.run_path(str(ROOT / "tests" / "faulty_train.py"), run_name="__main__")
