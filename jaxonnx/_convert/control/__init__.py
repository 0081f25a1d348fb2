"""If, Loop, Scan, sequences and optionals: the operators that only make sense inside a graph.

Importing this registers them.
"""

from jaxonnx._convert.control import branching, checkpointing, looping, scanning, sequences
