"""Tools that explain what is wrong: a gradient, a NaN, or the time that a step takes."""

from tinygrad_de.checking.anomaly import detect_anomaly
from tinygrad_de.checking.gradients import gradcheck
from tinygrad_de.checking.profiler import Profile, profile
from tinygrad_de.checking.report import GradcheckError, Report

__all__ = ["GradcheckError", "Profile", "Report", "detect_anomaly", "gradcheck", "profile"]
