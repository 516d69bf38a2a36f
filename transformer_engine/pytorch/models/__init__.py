"""Works on whole models of other libraries: finds their linear layers and converts them."""
