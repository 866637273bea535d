"""Layers: pools that replace average pooling, and the stages that recipes are made of."""

from ssnet_torch.functional.features import LocalFeatures
from ssnet_torch.nn.assignment import HardAssignment, SoftAssignment
from ssnet_torch.nn.averages import Averages, WholeImage
from ssnet_torch.nn.backbone import Backbone
from ssnet_torch.nn.cells import CellFeatures, CellWords
from ssnet_torch.nn.channels import Channels
from ssnet_torch.nn.cnn_features import CNNFeatures, FeatureMaps, LayerFeatures
from ssnet_torch.nn.coordinates import CoordinateCoding
from ssnet_torch.nn.dense_sift import DenseSIFT
from ssnet_torch.nn.dictionary import Dictionary
from ssnet_torch.nn.encoder import Encoder
from ssnet_torch.nn.fisher import FisherPool, FisherVector
from ssnet_torch.nn.fittable import Fittable
from ssnet_torch.nn.gmm import GaussianMixture
from ssnet_torch.nn.gmp import GeneralizedMaxPool, GMPWeights
from ssnet_torch.nn.kmeans import KMeans
from ssnet_torch.nn.llc import LLC
from ssnet_torch.nn.match_kernels import Chi2Kernel, IntersectionKernel, KernelSum, LinearKernel
from ssnet_torch.nn.normalize import PowerNorm
from ssnet_torch.nn.patch_color import PatchColor
from ssnet_torch.nn.pca import PCA
from ssnet_torch.nn.places import FoldAcross, Thinning
from ssnet_torch.nn.pooled_codes import PooledCodes
from ssnet_torch.nn.pyramid import PyramidPool, SpatialPyramidMatchKernel, SpatialPyramidPool
from ssnet_torch.nn.reduced_codes import ReducedCodes
from ssnet_torch.nn.regions import SuperpixelPool
from ssnet_torch.nn.saliency import GestaltSaliency
from ssnet_torch.nn.scale_pools import ScalePyramids
from ssnet_torch.nn.second_order import MatrixLog, MatrixSqrt, SecondOrder, SecondOrderPool
from ssnet_torch.nn.sketch import Sketch
from ssnet_torch.nn.slic import SLIC
from ssnet_torch.nn.sparse_code import SparseCoding
from ssnet_torch.nn.ssnet import SSNetPool, WeightedSecondOrder
from ssnet_torch.nn.superpixels import SalientFeatures, Superpixels
from ssnet_torch.nn.vlad import VLAD, VLADPool
from ssnet_torch.nn.wiring import Branches, Chain, OnValues, Pick

__all__ = [
    "LLC",
    "PCA",
    "SLIC",
    "VLAD",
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
    "Encoder",
    "FeatureMaps",
    "FisherPool",
    "FisherVector",
    "Fittable",
    "FoldAcross",
    "GMPWeights",
    "GaussianMixture",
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
    "PooledCodes",
    "PowerNorm",
    "PyramidPool",
    "ReducedCodes",
    "SSNetPool",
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
    "VLADPool",
    "WeightedSecondOrder",
    "WholeImage",
]
