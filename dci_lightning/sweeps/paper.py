"""Which variants make up each of the paper's tables, and the accuracy that the paper reports for them."""

SIZES = (16, 32, 64, 128, 256)
# Figure 4's two curves.
CURVES = {"full": "size_{}", "without IV": "size_{}_no_iv"}

TABLES = {
    "Table II": ["baseline", "backdoor_only", "iv_only", "paper", "bda_only", "full"],
    "Table III": ["random_dictionaries", "visual_only", "textual_only", "full", "no_l_ix", "no_l_ic", "no_l_ia"],
    "Figure 4": [pattern.format(size) for pattern in CURVES.values() for size in SIZES],
}

# Open, closed and overall, with PMC-CLIP encoders. Table III gives only the last.
REPORTED: dict[str, dict[str, tuple[float, ...]]] = {
    "vqarad": {
        "baseline": (70.9, 83.1, 78.3),
        "bda_only": (73.7, 85.7, 80.9),
        "iv_only": (73.2, 86.8, 81.4),
        "full": (74.3, 87.9, 82.5),
        "random_dictionaries": (76.5,),
        "visual_only": (81.8,),
        "textual_only": (81.4,),
        "no_l_ix": (80.9,),
        "no_l_ic": (82.0,),
        "no_l_ia": (81.8,),
    },
    "slake": {
        "baseline": (81.7, 85.1, 83.0),
        "bda_only": (84.5, 87.7, 85.8),
        "iv_only": (84.0, 87.0, 85.2),
        "full": (86.8, 91.3, 88.6),
        "random_dictionaries": (83.6,),
        "visual_only": (86.4,),
        "textual_only": (85.5,),
        "no_l_ix": (85.2,),
        "no_l_ic": (86.2,),
        "no_l_ia": (88.1,),
    },
    "pathvqa": {
        "baseline": (36.5, 83.2, 59.9),
        "bda_only": (38.6, 89.1, 63.9),
        "iv_only": (37.1, 85.0, 61.1),
        "full": (40.6, 92.0, 66.4),
        "random_dictionaries": (59.4,),
        "visual_only": (64.9,),
        "textual_only": (63.6,),
        "no_l_ix": (64.3,),
        "no_l_ic": (64.8,),
        "no_l_ia": (65.1,),
    },
    "slake_cp": {"full": (30.2, 74.1, 52.9)},
}
# The variants without our additions are the paper's models.
for figures in REPORTED.values():
    figures |= {new: figures[old] for new, old in (("paper", "full"), ("backdoor_only", "bda_only")) if old in figures}
