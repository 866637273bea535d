"""Any recipe as a scikit-learn estimator, over lists of paths or images."""

import collections
import numbers
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ssnet_torch.data.datasets import ImageSet
from ssnet_torch.data.messages import first_few
from ssnet_torch.data.sources import readable
from ssnet_torch.models.fitting.driver import solved_model
from ssnet_torch.models.inference import logits_and_novelty, outputs_for
from ssnet_torch.models.labels import probabilities
from ssnet_torch.models.registry import DEFAULT_RECIPE
from ssnet_torch.runtime.devices import usable_device

__all__ = ["ImageClassifier", "ImageEncoder"]

# The digests of the images in each of the last fits. Two folds may share none, so one fit is too few to remember.
_recent_fits: collections.deque[set[int]] = collections.deque(maxlen=2)


class _ImageEstimator(BaseEstimator):
    def __init__(
        self,
        recipe: str = DEFAULT_RECIPE,
        backbone: Any = None,
        *,
        settings: dict[str, Any] | None = None,
        pretrained: bool = True,
        device: str | None = None,
        batch_size: int | None = None,
        cache: str | bool | None = None,
        random_state: int | np.random.RandomState | None = 0,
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

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = True
        return tags

    def _fit(self, images: ImageSet) -> str | bool:
        """Returns the feature cache that it used."""
        seed, device = self.random_state, usable_device(self.device)
        images = readable({"train": images})["train"]
        cache = self.cache if self.cache is not None else device.type == "cpu" and _fitted_before(images)
        model = solved_model(
            self.recipe,
            self.backbone,
            images,
            pretrained=self.pretrained,
            settings=self.settings or {},
            device=device,
            seed=int(seed if isinstance(seed, numbers.Integral) else check_random_state(seed).randint(2**31 - 1)),
            batch_size=self.batch_size,
            cache=cache,
            progress=self.verbose,
        )
        # Left in eval mode, the model has no state for predictions on several threads to switch under each other.
        self.model_ = model.eval()
        return cache

    def _outputs(self, X: Any, function: Callable[[Any], Tensor] | None = None, cache: str | bool = False) -> Tensor:
        check_is_fitted(self)
        images = ImageSet.from_paths(X)
        outputs = outputs_for(
            self.model_, images, function, batch_size=self.batch_size, cache=cache, progress=self.verbose
        )
        if failed := (~outputs.isfinite().all(1)).nonzero()[:, 0].tolist():
            raise ValueError(f"The model gave NaN or inf for {first_few(map(images.title, failed))}: check its pixels.")
        return outputs


def _fitted_before(images: ImageSet) -> bool:
    """Whether one of the last few fits had some of these images, as in a search, where the feature cache pays."""
    digests = set(images.digests().tolist())
    again = any(not digests.isdisjoint(earlier) for earlier in list(_recent_fits))
    _recent_fits.append(digests)
    return again


class ImageClassifier(ClassifierMixin, _ImageEstimator):
    """A recipe on a frozen backbone, with a solved head.

    ``X`` is a list or one column of paths, PIL images, arrays or tensors. ``y`` has a label of any kind for each, or
    is an ``(n, K)`` matrix of zeros and ones for multi-label data.

    Args:
        recipe, backbone, pretrained: See :func:`ssnet_torch.create_model`.
        settings: The recipe's. A grid search reaches one as ``settings__NAME``.
        device: By default a GPU, if there is one.
        batch_size: Images in one pass. By default, as many as suit the device.
        cache: Where ``fit`` keeps the backbone's maps: a folder, True for the usual one, or False for nowhere. By
            default they are kept only when the CPU fits to the same images again, as in a search.
        random_state: The seed of all that is sampled, a ``RandomState``, or None for a new seed at each fit.
        verbose: Whether to show progress bars.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``'s columns.
        model_: The torch model, which :func:`ssnet_torch.save` takes.

    Example:
        >>> images = [np.full((32, 32, 3), grey, np.uint8) for grey in (0, 20, 230, 250)]
        >>> classifier = ImageClassifier("gap", "resnet18", pretrained=False)
        >>> classifier.fit(images, ["dark", "dark", "light", "light"]).predict(images[:1]).tolist()
        ['dark']
    """

    def fit(self, X: Any, y: Any) -> Self:
        if y is None:
            raise ValueError("ImageClassifier requires y to be passed, but the target y is None.")
        y = y.toarray() if hasattr(y, "toarray") else y
        # NumPy would turn a NaN among names into the class "nan".
        if any(label is None or str(label) in ("nan", "<NA>") for label in np.asarray(y, dtype=object).flat):
            raise ValueError("y has missing labels: leave those images out.")
        kind, y = type_of_target(y), np.asarray(y)
        if kind == "multilabel-indicator":
            self.classes_, labels = np.arange(y.shape[1]), y
        elif kind in ("binary", "multiclass"):
            self.classes_, labels = np.unique(y.ravel(), return_inverse=True)
        else:
            raise ValueError(f"y must hold class labels, or be a matrix of zeros and ones; it looks {kind}.")
        if len(self.classes_) < 2:
            raise ValueError("All the images have the same label, and a classifier needs at least two classes.")
        self._fit(ImageSet.from_paths(X, labels, [str(name) for name in self.classes_]))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(n, K)`` probabilities."""
        return probabilities(self._outputs(X), self.model_.multilabel).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest label of each image, or ``(n, K)`` zeros and ones for multi-label data."""
        chances = self.predict_proba(X)
        return (chances > 0.5).astype(int) if self.model_.multilabel else self.classes_[chances.argmax(1)]

    def novelty(self, X: Any) -> np.ndarray:
        """``(n,)`` from 0 to 1: the share of held-out training images that look more familiar than each image."""
        check_is_fitted(self)
        if self.model_.novelty is None:
            raise ValueError("This classifier does not measure novelty: fit it to more images.")
        return self._outputs(X, lambda images: logits_and_novelty(self.model_, images))[:, -1].numpy()


class ImageEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _ImageEstimator):
    """A recipe's descriptors, fitted without labels. It takes the arguments of :class:`ImageClassifier`.

    Example:
        >>> import torch
        >>> encoder = ImageEncoder("gap", "resnet18", pretrained=False)
        >>> encoder.fit_transform([torch.rand(3, 32, 48)]).shape
        (1, 512)
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        self._fit(ImageSet.from_paths(X))
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """The descriptors of the training images, which unlike others may come from the feature cache."""
        images = ImageSet.from_paths(X)
        return self._outputs(images.items, cache=self._fit(images)).float().numpy()

    @property
    def _n_features_out(self) -> int:
        return self.model_.out_features

    def transform(self, X: Any) -> np.ndarray:
        """``(n, F)`` float32 descriptors."""
        return self._outputs(X).float().numpy()
