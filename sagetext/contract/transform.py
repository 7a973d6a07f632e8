"""What `sagetext batch --sagemaker` and the server agree on, through Batch Transform.

An input line is {"row": ..., "path": ..., "body": ...}, or just a request's body. Its output line
is {"row": ..., "status": ..., "attributes": ..., "body": ...}.
"""

# SageMaker sets it to "true" in a transform job's container.
BATCH_VARIABLE = "SAGEMAKER_BATCH"
CONTENT_TYPE = "application/jsonlines"
# The smallest payload, 1 MB, can hold more rows than a CPU answers within a call's hour. So each
# call carries one row, and the engine batches the calls that are open together.
CONCURRENT_CALLS = 32
# Room for the largest request and its envelope. Times the calls, it may not exceed 100.
MAX_PAYLOAD_MB = 2
