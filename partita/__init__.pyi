from .basics.errors import PartitaError as PartitaError
from .execution.executor import Executor as Executor
from .planning.contract import ModelPartitioner as ModelPartitioner
from .planning.placement import Placement as Placement
from .planning.problem import Problem as Problem
from .rewrites.rule import RewriteRule as RewriteRule
