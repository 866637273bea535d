"""Layers: pools that replace average pooling, and the stages that recipes are made of."""

from ssnet_torch.functional.core.local_features import LocalFeatures
from ssnet_torch.nn.backbones.backbone import Backbone
from ssnet_torch.nn.backbones.extractor import CNNFeatures, FeatureMaps, LayerFeatures
from ssnet_torch.nn.codebooks.assignment import LLC, HardAssignment, SoftAssignment, SparseCoding
from ssnet_torch.nn.codebooks.dictionary import Dictionary
from ssnet_torch.nn.codebooks.encoder import Encoder
from ssnet_torch.nn.codebooks.fisher import FisherPool, FisherVector
from ssnet_torch.nn.codebooks.gmm import GaussianMixture
from ssnet_torch.nn.codebooks.kmeans import KMeans
from ssnet_torch.nn.codebooks.pooled_codes import PooledCodes
from ssnet_torch.nn.codebooks.reduced_codes import ReducedCodes
from ssnet_torch.nn.codebooks.vlad import VLAD, VLADPool
from ssnet_torch.nn.containers import Chain, OnValues, Pick
from ssnet_torch.nn.features.cells import CellFeatures, CellWords
from ssnet_torch.nn.features.dense_sift import DenseSIFT
from ssnet_torch.nn.features.pca import PCA
from ssnet_torch.nn.features.stages import Channels, CoordinateCoding, FoldAcross, PatchColor, Thinning, UnitLength
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.nn.gem import GeMPool
from ssnet_torch.nn.parts import Branches, EachLayer
from ssnet_torch.nn.pyramids.match_kernels import Chi2Kernel, IntersectionKernel, KernelSum, LinearKernel
from ssnet_torch.nn.pyramids.pyramid import PyramidPool, ScalePyramids, SpatialPyramidMatchKernel, SpatialPyramidPool
from ssnet_torch.nn.regions.gmp import GeneralizedMaxPool, GMPWeights, SuperpixelPool
from ssnet_torch.nn.regions.ssnet import SSNetPool, WeightedSecondOrder
from ssnet_torch.nn.regions.stages import AppendPosition, PoolRegions, SaliencyFloor, WeightedMean, WeightedMoments
from ssnet_torch.nn.regions.superpixels import SLIC, GestaltSaliency, SalientFeatures, Superpixels
from ssnet_torch.nn.second_order.averages import Averages, FirstOrder, WholeImage
from ssnet_torch.nn.second_order.descriptors import PowerNorm, Sketch
from ssnet_torch.nn.second_order.pooling import MatrixLog, MatrixSqrt, SecondOrder, SecondOrderPool

__all__ = [
    "LLC",
    "PCA",
    "SLIC",
    "VLAD",
    "AppendPosition",
    "Averages",
    "Backbone",
    "Branches",
    "CNNFeatures",
    "CellFeatures",
    "CellWords",
    "Chain",
    "Channels",
    "Chi2Kernel",
    "CoordinateCoding",
    "DenseSIFT",
    "Dictionary",
    "EachLayer",
    "Encoder",
    "FeatureMaps",
    "FirstOrder",
    "FisherPool",
    "FisherVector",
    "Fittable",
    "FoldAcross",
    "GMPWeights",
    "GaussianMixture",
    "GeMPool",
    "GeneralizedMaxPool",
    "GestaltSaliency",
    "HardAssignment",
    "IntersectionKernel",
    "KMeans",
    "KernelSum",
    "LayerFeatures",
    "LinearKernel",
    "LocalFeatures",
    "MatrixLog",
    "MatrixSqrt",
    "OnValues",
    "PatchColor",
    "Pick",
    "PoolRegions",
    "PooledCodes",
    "PowerNorm",
    "PyramidPool",
    "ReducedCodes",
    "SSNetPool",
    "SaliencyFloor",
    "SalientFeatures",
    "ScalePyramids",
    "SecondOrder",
    "SecondOrderPool",
    "Sketch",
    "SoftAssignment",
    "SparseCoding",
    "SpatialPyramidMatchKernel",
    "SpatialPyramidPool",
    "SuperpixelPool",
    "Superpixels",
    "Thinning",
    "UnitLength",
    "VLADPool",
    "WeightedMean",
    "WeightedMoments",
    "WeightedSecondOrder",
    "WholeImage",
]
