"""The last module that a fork server loads. Without it, each child's first collection would copy all of its pages."""

import gc

gc.freeze()
