"""What Stoker does on AWS. Its interface is the `stoker` command; every module is private."""

from stoker_aws._account import Account, AwsError, explaining
from stoker_aws._cloudwatch import Failed, Line, Source, read_log_lines
from stoker_aws._deploy import Removal, deploy_endpoint, template_without_aws
from stoker_aws._deployed import Change
from stoker_aws._deployment import ASYNC, LIMITS, REALTIME, SERVERLESS, Deployment, Limits
from stoker_aws._endpoint import Endpoint, ModelError
from stoker_aws._hosting import Hosting
from stoker_aws._instances import DEFAULT_INSTANCE_TYPE
from stoker_aws._job import (
    ASSEMBLY_TYPES,
    BATCH_STRATEGIES,
    COMPRESSION_TYPES,
    CSV,
    JOIN_SOURCES,
    JSON_LINES,
    SPLIT_TYPES,
    InvalidJob,
    Job,
)
from stoker_aws._json_path import JsonPath, NoMatch
from stoker_aws._model_data import ModelData, ModelStore
from stoker_aws._names import component_log_group
from stoker_aws._report import WINDOW_MINUTES, report_on_endpoint
from stoker_aws._resources import split_s3
from stoker_aws._transform_job import TransformJob, run_transform_job
