"""Votes as a routing rule sees them: stored whole, or factored into children and matrices."""

from somcaps.ops.rule import SoftRule
from somcaps.votes.base import Votes
from somcaps.votes.factored import FactoredVotes
from somcaps.votes.stored import StoredVotes

__all__ = ["FactoredVotes", "SoftRule", "StoredVotes", "Votes"]
