"""Carrying out the policy's actions on real processes, and telling it what they did."""

from stoker.pool.io._held_replies import HeldReplies
from stoker.pool.io._invocation import Invocation
from stoker.pool.io._link import LinkContext
from stoker.pool.io._reporter import Reporter
from stoker.pool.io._root_template import RootTemplate
from stoker.pool.io._session_files import SessionFiles
from stoker.pool.io._template_link import TemplateLink
from stoker.pool.io._worker_link import WorkerLink
