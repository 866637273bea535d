"""The mathematics, on plain tensors."""

from ssnet_torch.functional.codebooks.assignment import hard_assign, nearest_codewords, soft_assign
from ssnet_torch.functional.codebooks.fisher import fisher_vector
from ssnet_torch.functional.codebooks.llc import llc
from ssnet_torch.functional.codebooks.sparse_code import sparse_code
from ssnet_torch.functional.codebooks.vlad import vlad
from ssnet_torch.functional.core.local_features import LocalFeatures, flatten_maps
from ssnet_torch.functional.core.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.core.sketch import count_sketch
from ssnet_torch.functional.features.cells import gabor_texture, hsv_histograms
from ssnet_torch.functional.features.dense_sift import dense_sift
from ssnet_torch.functional.features.keypoints import dog_keypoints, filter_keypoints
from ssnet_torch.functional.features.maps import append_coordinates
from ssnet_torch.functional.pyramids.match_kernels import chi2_distance, chi2_kernel, intersection_kernel, linear_kernel
from ssnet_torch.functional.pyramids.partitions import angle_partition, color_partitions, spatial_partition
from ssnet_torch.functional.pyramids.pyramid import feature_pyramid, spatial_pyramid
from ssnet_torch.functional.regions.gmp import gmp_block_weights, gmp_weights
from ssnet_torch.functional.regions.gmp_ridge import generalized_max_pool, gmp_ridge_weights
from ssnet_torch.functional.regions.pooling import pool_regions, region_sizes, regions_at
from ssnet_torch.functional.regions.saliency import bottleneck_distance, saliency, saliency_terms, select_salient
from ssnet_torch.functional.regions.slic import slic
from ssnet_torch.functional.second_order.matrix import matrix_log, matrix_sqrt
from ssnet_torch.functional.second_order.pooling import (
    second_order_average,
    second_order_log,
    second_order_max,
    second_order_sqrt,
)

__all__ = [
    "LocalFeatures",
    "angle_partition",
    "append_coordinates",
    "bottleneck_distance",
    "chi2_distance",
    "chi2_kernel",
    "color_partitions",
    "count_sketch",
    "dense_sift",
    "dog_keypoints",
    "feature_pyramid",
    "filter_keypoints",
    "fisher_vector",
    "flatten_maps",
    "gabor_texture",
    "generalized_max_pool",
    "gmp_block_weights",
    "gmp_ridge_weights",
    "gmp_weights",
    "hard_assign",
    "hsv_histograms",
    "intersection_kernel",
    "l2_normalize",
    "linear_kernel",
    "llc",
    "matrix_log",
    "matrix_sqrt",
    "nearest_codewords",
    "pool_regions",
    "power_normalize",
    "region_sizes",
    "regions_at",
    "saliency",
    "saliency_terms",
    "second_order_average",
    "second_order_log",
    "second_order_max",
    "second_order_sqrt",
    "select_salient",
    "slic",
    "soft_assign",
    "sparse_code",
    "spatial_partition",
    "spatial_pyramid",
    "vlad",
]
