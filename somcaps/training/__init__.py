"""Train an image classifier, and use it: what the `somcaps` command runs. Only the names below are public."""

from somcaps.training.checkpoint import load_model
from somcaps.training.classifier import Classifier, Prediction
from somcaps.training.error import TrainingError
from somcaps.training.evaluation import Evaluation
from somcaps.training.fitting import fit

__all__ = ["Classifier", "Evaluation", "Prediction", "TrainingError", "fit", "load_model"]
