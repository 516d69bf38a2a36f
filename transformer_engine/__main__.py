"""python -m transformer_engine {info,selftest,bench,report}"""

import sys

from transformer_engine.cli import main

sys.exit(main())
