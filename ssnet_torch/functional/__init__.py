"""The mathematics, on plain tensors."""

from ssnet_torch.functional.assignment import hard_assign, nearest_codewords, soft_assign
from ssnet_torch.functional.cells import gabor_texture, hsv_histograms
from ssnet_torch.functional.coordinates import append_coordinates
from ssnet_torch.functional.dense_sift import dense_sift
from ssnet_torch.functional.features import LocalFeatures, flatten_maps
from ssnet_torch.functional.fisher import fisher_vector
from ssnet_torch.functional.gmp import gmp_block_weights, gmp_weights
from ssnet_torch.functional.gmp_ridge import generalized_max_pool, gmp_ridge_weights
from ssnet_torch.functional.keypoints import dog_keypoints, filter_keypoints
from ssnet_torch.functional.llc import llc
from ssnet_torch.functional.match_kernels import chi2_distance, chi2_kernel, intersection_kernel, linear_kernel
from ssnet_torch.functional.matrix import matrix_log, matrix_sqrt
from ssnet_torch.functional.normalize import l2_normalize, power_normalize
from ssnet_torch.functional.partitions import angle_partition, color_partitions, spatial_partition
from ssnet_torch.functional.pyramid import feature_pyramid, spatial_pyramid
from ssnet_torch.functional.regions import pool_regions, region_sizes, regions_at
from ssnet_torch.functional.saliency import bottleneck_distance, saliency, saliency_terms, select_salient
from ssnet_torch.functional.second_order import (
    second_order_average,
    second_order_log,
    second_order_max,
    second_order_sqrt,
)
from ssnet_torch.functional.sketch import count_sketch
from ssnet_torch.functional.slic import slic
from ssnet_torch.functional.sparse_code import sparse_code
from ssnet_torch.functional.vlad import vlad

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
