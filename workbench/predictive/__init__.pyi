from .filtering import FilterResult as FilterResult
from .inference import Inference as Inference
from .messages import PredictionError as PredictionError
from .messages import combine as combine
from .messages import integrate as integrate
from .model import Network as Network
from .rules import Rules as Rules
from .temporal_model import TemporalNetwork as TemporalNetwork
