"""The gateway, the fleet's one door: filters each call and forwards it to the service that owns it.

``server`` starts it, ``proxy`` serves each call, and ``filter`` is the plugin interface. It imports only ``core``,
``rpc`` and the protos.
"""
