"""`timetrial run`, under the name that AlgoPerf's launch scripts use."""

import sys

from timetrial.runners import dispatch

if __name__ == "__main__":
    sys.exit(dispatch.main(["run", *sys.argv[1:]]))
