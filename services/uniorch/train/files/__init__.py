"""A worker's files, on a node that may see neither the job's inputs nor the run's folder.

``inputs`` finds the former. The latter is the run's ``home``, of which a ``remote`` node keeps a copy whose changes the
``uplink`` sends. Bytes travel through the agent, over the ``head_link``, so only the worker's own user touches a file.
"""

from uniorch.train.files.access import enter, home, with_original_paths

__all__ = ["enter", "home", "with_original_paths"]
