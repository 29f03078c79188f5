"""Losses as modules. The formulas are in `nn.functional`. Weights are buffers, so `.to` moves them."""

from tinygrad_de.nn import functional as F
from tinygrad_de.nn.families import layer

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CosineEmbeddingLoss", "CrossEntropyLoss", "GaussianNLLLoss",
    "HingeEmbeddingLoss", "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss", "MarginRankingLoss",
    "MultiLabelSoftMarginLoss", "MultiMarginLoss", "NLLLoss", "PoissonNLLLoss", "SmoothL1Loss", "SoftMarginLoss",
    "TripletMarginLoss", "TripletMarginWithDistanceLoss",
]  # fmt: skip

BCELoss = layer("BCELoss", F.binary_cross_entropy, inputs=2)
BCEWithLogitsLoss = layer("BCEWithLogitsLoss", F.binary_cross_entropy_with_logits, inputs=2)
CosineEmbeddingLoss = layer("CosineEmbeddingLoss", F.cosine_embedding_loss, inputs=3)
CrossEntropyLoss = layer("CrossEntropyLoss", F.cross_entropy, inputs=2)
CTCLoss = layer("CTCLoss", F.ctc_loss, inputs=4)
GaussianNLLLoss = layer("GaussianNLLLoss", F.gaussian_nll_loss, inputs=3)
HingeEmbeddingLoss = layer("HingeEmbeddingLoss", F.hinge_embedding_loss, inputs=2)
HuberLoss = layer("HuberLoss", F.huber_loss, inputs=2)
KLDivLoss = layer("KLDivLoss", F.kl_div, inputs=2)
L1Loss = layer("L1Loss", F.l1_loss, inputs=2)
MarginRankingLoss = layer("MarginRankingLoss", F.margin_ranking_loss, inputs=3)
MSELoss = layer("MSELoss", F.mse_loss, inputs=2)
MultiLabelSoftMarginLoss = layer("MultiLabelSoftMarginLoss", F.multilabel_soft_margin_loss, inputs=2)
MultiMarginLoss = layer("MultiMarginLoss", F.multi_margin_loss, inputs=2)
NLLLoss = layer("NLLLoss", F.nll_loss, inputs=2)
PoissonNLLLoss = layer("PoissonNLLLoss", F.poisson_nll_loss, inputs=2)
SmoothL1Loss = layer("SmoothL1Loss", F.smooth_l1_loss, inputs=2)
SoftMarginLoss = layer("SoftMarginLoss", F.soft_margin_loss, inputs=2)
TripletMarginLoss = layer("TripletMarginLoss", F.triplet_margin_loss, inputs=3)
TripletMarginWithDistanceLoss = layer("TripletMarginWithDistanceLoss", F.triplet_margin_with_distance_loss, inputs=3)
