# Prints the interpreter and the folders that it needs, or nothing if it has no
# PyTorch. Importing PyTorch just to find it could take a minute.
import importlib.util
import sys

spec = importlib.util.find_spec("torch")
if spec and spec.origin:
    print(sys.executable, sys.prefix, sys.base_prefix, spec.origin, *filter(None, sys.path), sep="\n")
