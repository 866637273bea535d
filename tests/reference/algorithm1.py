"""SSNet's Algorithm 1 with Fisher codes, as printed: one image, one region at a time, in float64."""

import math

import numpy as np
import torch

from tests.reference.encoders import fisher_codes
from tests.reference.saliency import saliency
from tests.reference.second_order import log, power


def algorithm1(image, labels, features, xy, fitted, *, ratio, lambda1, lambda2, pooling="wsomp"):
    """The descriptor of an ``(H, W, 3)`` image with ``(H, W)`` superpixels and ``(N, 128)`` SIFT at ``(N, 2)`` places.

    ``fitted`` is from :func:`fitted_values`.
    """
    used = np.unique(labels)
    scores = saliency(image, labels, used.max() + 1)[used]  # Step 1
    count = max(1, math.floor(len(used) * ratio + 0.5))  # Step 2
    salient = used[np.argsort(-scores, kind="stable")[:count]]  # Step 3
    region = labels[(xy[:, 1] * labels.shape[0]).astype(int), (xy[:, 0] * labels.shape[1]).astype(int)]
    vectors = []
    for label in np.intersect1d(salient, region):
        x, places = (features[region == label] - fitted["mean"]) @ fitted["components"].T, xy[region == label]  # 4.1
        phi = fisher_codes(torch.from_numpy(x), *fitted["mixture"]).numpy() @ fitted["projection"]  # Step 4.2
        k, s = phi @ phi.T, np.exp(-np.abs(places[:, None] - places).sum(2) / 2)  # Eq. 24
        weights = np.linalg.solve(k @ k + lambda1 * k + lambda2 * s, k @ np.ones(len(k)))  # Step 4.3
        vectors.append(phi.T @ weights)  # Step 4.4
    vectors = np.array(vectors)
    if pooling == "wsomp":
        matrix = np.full((vectors.shape[1],) * 2, -np.inf)
        for vector in vectors:
            np.maximum(matrix, np.outer(vector, vector), out=matrix)  # Eq. 28
        matrix = power(matrix, 0.5)  # Eq. 30
    else:
        eps = 0.1 * np.mean(vectors**2)
        matrix = log(vectors, eps) - np.log(eps) * np.eye(vectors.shape[1])  # Eq. 27, 29
    descriptor = matrix[np.triu_indices(len(matrix))]  # Eq. 31, 32
    if "order" in fitted:
        buckets = np.arange(len(descriptor)) % fitted["length"]
        descriptor = np.bincount(buckets, descriptor[fitted["order"]] * fitted["signs"])
    return descriptor / np.linalg.norm(descriptor)


def fitted_values(model):
    """What a fitted ``ssnet_sift_paper`` model has learned, as plain float64 values on the CPU."""
    pca, codes, sketch = model.stages.reduce.stage, model.stages.encode.stage, model.stages.pool.second_order.sketch
    mixture = codes.encoder.codebook
    arrays = {"mean": pca.mean, "components": pca.weight, "projection": codes.projection}
    values = {name: value.detach().cpu().double().numpy() for name, value in arrays.items()}
    values["mixture"] = [part.detach().cpu().double() for part in (mixture.means, mixture.variances, mixture.priors)]
    if hasattr(sketch, "order"):
        values |= {"order": sketch.order.cpu().numpy(), "signs": sketch.signs.cpu().numpy()}
    return values | {"length": model.out_features}


def describe(model, fitted, image, **settings):
    """Algorithm 1 on a ``(3, H, W)`` float image. It borrows the model's SLIC and SIFT, which have their own checks."""
    front = model.stages.features
    size = (front.superpixels.size,) * 2
    small = torch.nn.functional.interpolate(image[None], size, mode="bilinear", antialias=True)
    labels, sift = front.superpixels.slic(small)[0].cpu().numpy(), front.extractor(image[None])
    picture, features, xy = (x.cpu().double().numpy() for x in (small[0].permute(1, 2, 0), sift.values[0], sift.xy[0]))
    return torch.from_numpy(algorithm1(picture, labels, features, xy, fitted, **settings))
