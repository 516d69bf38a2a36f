import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VECTORS = Path(os.environ.get("NVTE_TEST_VECTORS") or ROOT.parent / "shared" / "vectors")
