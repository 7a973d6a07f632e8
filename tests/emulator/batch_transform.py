"""Batch Transform for moto, which by itself records a job and runs nothing.

It calls a real server as SageMaker's documents say that a job does: each instance is a container
of its own, each file goes to one instance, and a file that gets an error status has no output.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
from moto.core.responses import ActionResult
from moto.sagemaker.exceptions import ValidationError
from moto.sagemaker.models import SageMakerModelBackend
from moto.sagemaker.responses import SageMakerResponse

_MB = 1024 * 1024
_RETRIES = 3


class BatchTransform(contextlib.ExitStack):
    """`run_container(model, variables)` is a context manager for a server that has `.url`.

    `s3_as(role_arn)` gives the client with which a job reads and writes. `before_file(key)` may
    block, or raise to fail that file. `served` lists the files that each instance has finished.
    """

    def __init__(self, run_container, s3_as):
        super().__init__()
        self._run_container, self._s3_as = run_container, s3_as
        self.before_file = lambda key: None
        self.jobs = []
        self.served = []
        self._threads = []

    def __enter__(self):
        create = SageMakerModelBackend.create_transform_job

        def create_and_run(backend, **request):
            model = backend.describe_model(request["model_name"])
            if request["max_concurrent_transforms"] * request["max_payload_in_mb"] > 100:
                raise ValidationError(message="The payload times the concurrency exceeds 100 MB.")
            job = create(backend, **request)
            job.transform_job_status = "InProgress"
            self.jobs.append(job)
            self._threads.append(threading.Thread(target=self._run, args=(job, model)))
            self._threads[-1].start()
            return job

        def stop(response):
            job = response.sagemaker_backend.transform_jobs[response._get_param("TransformJobName")]
            if job.transform_job_status != "InProgress":
                raise ValidationError(message=f"The job is {job.transform_job_status}.")
            job.transform_job_status = "Stopping"
            return ActionResult({})

        patch = mock.patch.object
        self.enter_context(patch(SageMakerModelBackend, "create_transform_job", create_and_run))
        self.enter_context(patch(SageMakerResponse, "stop_transform_job", stop, create=True))
        self.callback(self.join)
        return self

    def join(self):
        for thread in self._threads:
            thread.join()

    def _run(self, job, model):
        try:
            s3 = self._s3_as(model.execution_role_arn)
            bucket, prefix = _place(job.transform_input["DataSource"]["S3DataSource"]["S3Uri"])
            listed = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
            keys = [entry["Key"] for page in listed for entry in page["Contents"]]
            count = job.transform_resources["InstanceCount"]
            with ThreadPoolExecutor(count) as instances:
                shares = [keys[index::count] for index in range(count)]
                list(instances.map(lambda share: self._instance(job, model, s3, share), shares))
        except Exception as error:
            job.failure_reason = f"AlgorithmError: {error!r}"
        ended = "Failed" if job.failure_reason else "Completed"
        job.transform_job_status = "Stopped" if job.transform_job_status == "Stopping" else ended

    def _instance(self, job, model, s3, keys):
        served = []
        self.served.append(served)
        variables = model.primary_container["Environment"] | {"SAGEMAKER_BATCH": "true"}
        with (
            self._run_container(model, variables) as server,
            httpx.Client(base_url=server.url, timeout=240) as http,
        ):
            http.get("/ping").raise_for_status()
            http.get("/execution-parameters").raise_for_status()
            for key in keys:
                try:
                    self.before_file(key)
                    if job.transform_job_status == "Stopping":
                        return
                    self._transform(job, s3, http, key)
                    served.append(key)
                except Exception as error:
                    job.failure_reason = f"ClientError: {error}"

    def _transform(self, job, s3, http, key):
        source, target = job.transform_input, job.transform_output
        assert (job.batch_strategy, source["SplitType"]) == ("SingleRecord", "Line")
        headers = {"content-type": source["ContentType"], "accept": target["Accept"]}

        def invoke(record):
            assert len(record) <= job.max_payload_in_mb * _MB, "Too much data for max payload size"
            for _ in range(1 + _RETRIES):
                if (reply := http.post("/invocations", content=record, headers=headers)).is_success:
                    break
            ending = b"\n" if target["AssembleWith"] == "Line" else b""
            return reply.raise_for_status().content + ending

        bucket, prefix = _place(source["DataSource"]["S3DataSource"]["S3Uri"])
        records = s3.get_object(Bucket=bucket, Key=key)["Body"].read().splitlines(keepends=True)
        with ThreadPoolExecutor(job.max_concurrent_transforms) as calls:
            replies = b"".join(calls.map(invoke, records))
        bucket, folder = _place(target["S3OutputPath"])
        name = f"{folder.rstrip('/')}/{key.removeprefix(prefix)}.out"
        s3.put_object(Bucket=bucket, Key=name, Body=replies)


def _place(uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key
