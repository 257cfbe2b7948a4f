"""Temperature scaling: the confidence in a prediction becomes the chance that it is right."""

import numpy as np

TYPICAL_TEMPERATURE = 1.3  # fine-tuned models are a little overconfident
_PRIOR_SPREAD = 0.35  # of the temperature's logarithm
_LOG_RATIOS = np.linspace(-2.5, 2.5, 101)  # of a candidate to the typical temperature
_MAX_CONFIDENCE = 0.999  # so that one wrongly labelled row cannot decide the fit


def probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    """Softmax over each row."""
    weights = np.exp((scores - scores.max(1, keepdims=True)) / temperature)
    return weights / weights.sum(1, keepdims=True)


def fit_temperature(
    scores: np.ndarray,
    truths: np.ndarray,
    typical: float = TYPICAL_TEMPERATURE,
    spread: float = _PRIOR_SPREAD,
) -> float:
    """The likeliest one, given which of the top predictions were right.

    Thirty rows often have no mistake, or three by chance, so a prior around `typical` steadies the
    fit. A few hundred rows outweigh it.
    """
    if not len(truths):
        return typical
    is_right = scores.argmax(1) == truths

    def loss(log_ratio: float) -> float:
        confidences = probabilities(scores, typical * np.exp(log_ratio)).max(1)
        confidences = confidences.clip(max=_MAX_CONFIDENCE)
        nats = -np.log(np.where(is_right, confidences, 1 - confidences)).sum()
        return float(nats + (log_ratio / spread) ** 2 / 2)

    return float(typical * np.exp(min(_LOG_RATIOS, key=loss)))
