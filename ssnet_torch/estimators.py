"""Any recipe as a scikit-learn estimator, over lists of paths or images."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.sources import readable
from ssnet_torch.models.fitting.driver import solved_model
from ssnet_torch.models.inference import outputs_for
from ssnet_torch.models.labels import probabilities

__all__ = ["ImageClassifier", "ImageEncoder"]


class _ImageEstimator(BaseEstimator):
    def __init__(
        self,
        recipe: str = "ssnet",
        backbone: Any = None,
        *,
        settings: dict[str, Any] | None = None,
        pretrained: bool = True,
        device: str | None = None,
        batch_size: int = 16,
        cache: str | bool = True,
        random_state: int = 0,
        verbose: bool = False,
    ) -> None:
        self.recipe, self.backbone, self.settings, self.pretrained = recipe, backbone, settings, pretrained
        self.device, self.batch_size, self.cache = device, batch_size, cache
        self.random_state, self.verbose = random_state, verbose

    def set_params(self, **params: Any) -> Self:
        """Also takes ``settings__NAME``, so that a grid search can vary one of the recipe's settings."""
        nested = {key: params.pop(key) for key in list(params) if key.startswith("settings__")}
        super().set_params(**params)
        if nested:
            self.settings = (self.settings or {}) | {key.removeprefix("settings__"): v for key, v in nested.items()}
        return self

    def _fit(self, images: ImageSet) -> Self:
        self.model_ = solved_model(
            self.recipe,
            self.backbone,
            readable({"train": images})["train"],
            pretrained=self.pretrained,
            settings=self.settings or {},
            device=self.device,
            seed=self.random_state,
            **self._options(),
        )
        return self

    def _outputs(self, X: Any) -> Tensor:
        check_is_fitted(self)
        return outputs_for(self.model_, ImageSet.from_paths(X), **self._options())

    def _options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "cache": self.cache, "progress": self.verbose}


class ImageClassifier(ClassifierMixin, _ImageEstimator):
    """A recipe on a frozen backbone, with a solved head.

    ``X`` is a list of paths, PIL images, arrays or tensors. ``y`` has a label of any kind for each, or is an
    ``(n, K)`` matrix of zeros and ones for multi-label data.

    Args:
        recipe, backbone, pretrained: See :func:`ssnet_torch.create_model`.
        settings: The recipe's. A grid search reaches one as ``settings__NAME``.
        device: By default a GPU, if there is one.
        batch_size: Images in one pass.
        cache: Where the backbone's maps are kept: a folder, True for the usual one, or False for nowhere.
        random_state: The seed of all that is sampled.
        verbose: Whether to show progress bars.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``'s columns.
        model_: The torch model, which :func:`ssnet_torch.save` takes.

    Example:
        >>> images = [np.full((32, 32, 3), grey, np.uint8) for grey in (0, 20, 230, 250)]
        >>> classifier = ImageClassifier("gap", "resnet18", pretrained=False, cache=False)
        >>> classifier.fit(images, ["dark", "dark", "light", "light"]).predict(images[:1]).tolist()
        ['dark']
    """

    def fit(self, X: Any, y: Any) -> Self:
        kind, y = type_of_target(y), np.asarray(y)
        if kind == "multilabel-indicator":
            self.classes_, labels = np.arange(y.shape[1]), y
        elif kind in ("binary", "multiclass"):
            self.classes_, labels = np.unique(y.ravel(), return_inverse=True)
        else:
            raise ValueError(f"y must hold class labels, or be a matrix of zeros and ones; it looks {kind}.")
        if len(self.classes_) < 2:
            raise ValueError("All the images have the same label, and a classifier needs at least two classes.")
        return self._fit(ImageSet.from_paths(X, labels, [str(name) for name in self.classes_]))

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(n, K)`` probabilities."""
        return probabilities(self._outputs(X), self.model_.multilabel).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each image, or ``(n, K)`` zeros and ones for multi-label data."""
        chances = self.predict_proba(X)
        return (chances > 0.5).astype(int) if self.model_.multilabel else self.classes_[chances.argmax(1)]


class ImageEncoder(TransformerMixin, _ImageEstimator):
    """A recipe's descriptors, fitted without labels. It takes the arguments of :class:`ImageClassifier`.

    Example:
        >>> encoder = ImageEncoder("gap", "resnet18", pretrained=False, cache=False)
        >>> encoder.fit_transform([torch.rand(3, 32, 48)]).shape
        (1, 512)
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        return self._fit(ImageSet.from_paths(X))

    def transform(self, X: Any) -> np.ndarray:
        """``(n, F)`` float32 descriptors."""
        return self._outputs(X).to(torch.float32).numpy()
