"""How models are assessed: splits, scaling, baselines, surrogates, metrics and intervals."""
