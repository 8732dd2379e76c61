"""The methods that a recipe's conformer can switch on, beside its CTC and attention loss.

They are a transducer, streaming, a shallow start, LF-MMI and consistency regularisation.
"""

from asr_core.models.conformer.config import ConformerOptions, LossOptions
from asr_core.models.conformer.model import ConformerBase
from asr_core.models.conformer.objective import augment_for, build_objective

__all__ = ["ConformerBase", "ConformerOptions", "LossOptions", "augment_for", "build_objective"]
