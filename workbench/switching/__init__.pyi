from .hmm import HMM as HMM
from .model import SwitchingModel as SwitchingModel
from .slds import SwitchingLDS as SwitchingLDS
