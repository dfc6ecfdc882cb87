"""The gRPC plumbing that the services, the gateway and the SDK share.

Servers, channels, tokens, TLS, and conversion between messages and core types. It imports only ``core`` and the protos,
and no worker imports it.
"""

import os

# gRPC reads these when it loads. Its fork handlers can deadlock a process that starts a child during a call; our
# children exec at once and need none. Its own log lines only repeat errors that we report in words.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
