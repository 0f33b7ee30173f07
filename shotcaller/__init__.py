"""The command-line interface, which starts the proxy, the worker and a local backend."""

import gc

# Set at package import, so that it applies in every process. With the default threshold, garbage
# collection takes about 20% of the startup time.
gc.set_threshold(20_000)
