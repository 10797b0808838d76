"""`python -m swml.torch build` compiles the back end ahead of its first use, as for an image."""

import argparse
import sys

from swml import Error
from swml.torch._build import build_ahead

parser = argparse.ArgumentParser(
    "python -m swml.torch", description="Compiles swml's back end for the installed PyTorch."
)
parser.add_argument("command", choices=["build"])
parser.parse_args()
try:
    print(build_ahead())
except Error as error:
    sys.exit(f"swml: {error}")
