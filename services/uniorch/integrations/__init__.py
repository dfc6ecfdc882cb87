"""What a user adds to a script of their own. docs/trainer.md describes it, and it needs no service."""

from uniorch.integrations.trainer import balance_trainer

__all__ = ["balance_trainer"]
