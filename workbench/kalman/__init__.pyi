from .decoder import Decoder as Decoder
from .identification import identify as identify
from .model import Gaussian as Gaussian
from .model import StateSpace as StateSpace
from .online import OnlineFilter as OnlineFilter
from .poisson.holdout import compute_bits_per_spike as compute_bits_per_spike
from .poisson.model import PoissonStateSpace as PoissonStateSpace
