"""The switch that `export` turns, so that operators and models record themselves instead of running."""

import jax

# Unlike a context variable it is part of every `jit`'s cache key, so traces of the two kinds never mix.
RECORDER = jax.make_user_context(None)
