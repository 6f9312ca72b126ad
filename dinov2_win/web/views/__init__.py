"""The screens, in the order in which a user meets them."""

from dinov2_win.web.views import data, files, jobs, models, review, runs
from dinov2_win.web.views.common import WORKSPACE

__all__ = ["BLUEPRINTS", "WORKSPACE"]

BLUEPRINTS = [module.blueprint for module in (data, review, runs, models, jobs, files)]
