from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VECTORS = ROOT / "tests/vectors"
SIGNATURES = ROOT / "tests/signatures.json"  # Transformer Engine's; see vectors/README.md
