from .coupling import coupling_map as coupling_map
from .coupling import softmax_map as softmax_map
from .examples import planted as planted
from .model import PairOperator as PairOperator
from .subject_maps import compute_contrast as compute_contrast
from .subject_maps import compute_subject_maps as compute_subject_maps
from .views.brain import plot_brain as plot_brain
