"""ministack, with what it lacks. It runs in ministack's own environment.

SageMaker's resources and CodeBuild's builds are handed to the test process at TESTS_URL, which
in turn moves the clock through CONTROL_PORT.
"""

import base64
import json
import os
import threading
import time
import uuid
from datetime import datetime, timedelta

from ministack import app
from ministack.core import iam_actions, lambda_runtime
from ministack.core.lambda_runtime import execution_credentials
from ministack.core.responses import error_response_json, json_response
from ministack.services import apigateway_v1, cloudformation, codebuild, ecr, eventbridge, sts
from ministack.services.cloudformation import provisioners, stacks

from tests.emulator import gateway_access, rpc

ACCOUNT = os.environ["MINISTACK_ACCOUNT_ID"]
# Small, so that a small layer takes several parts.
PART_SIZE = 1024
# The name of the role behind each access key.
ROLES = {}


def tests(function, *arguments):
    return rpc.call(os.environ["TESTS_URL"], function, *arguments)


def credentials(role_arn):
    """As variables. IAM then holds the caller to that role's policies."""
    session = f"arn:aws:lambda:us-east-1:{ACCOUNT}:function:service"
    return execution_credentials({"Role": role_arn, "FunctionArn": session})


def add_sagemaker(kind, replacing):
    def create(logical_id, properties, stack):
        return tests("create_resource", kind, f"{logical_id}-{uuid.uuid4().hex[:12]}", properties)

    def update(arn, old, new, stack):
        return tests("update_resource", kind, arn, new)

    def delete(arn, properties):
        tests("delete_resource", kind, arn)

    resource_type = f"AWS::SageMaker::{kind}"
    handlers = {"create": create, "update": update, "delete": delete}
    provisioners._RESOURCE_HANDLERS[resource_type] = handlers
    provisioners._REPLACING_PROPERTIES[resource_type] = replacing


def execute_build(build_id, project):
    build = codebuild._builds[build_id]
    # ministack drops a project's LogsConfig, so it is read from the stack.
    (properties,) = (
        resource["Properties"]
        for stack in cloudformation._stacks.values()
        for resource in stack.get("_resources", {}).values()
        if resource.get("PhysicalResourceId") == project["name"]
    )
    build["logs"]["groupName"] = properties["LogsConfig"]["CloudWatchLogs"]["GroupName"]
    succeeded, lines = False, []
    try:
        succeeded, lines = tests("run_build", project)
    finally:
        write = codebuild._log_sink(build)
        for line in lines:
            write(line)
        codebuild._finish_build(build, "SUCCEEDED" if succeeded else "FAILED")


def resource_arn(service, method, path, headers, body, *rest, own=iam_actions.extract_resource_arn):
    """What IAM checks, for the calls in which ministack does not find it."""
    request = json.loads(body) if service in ("codebuild", "ecr", "logs", "ssm") else {}
    match request:
        case {"id": build_id} | {"ids": [build_id]}:
            return codebuild._project_arn(build_id.partition(":")[0])
        case {"repositoryNames": [name]}:
            return ecr._repo_arn(name)
        case {"logGroupName": group, "logStreamName": stream}:
            return f"arn:aws:logs:us-east-1:{ACCOUNT}:log-group:{group}:log-stream:{stream}"
        case {"Path": parameter_path}:
            return f"arn:aws:ssm:us-east-1:{ACCOUNT}:parameter{parameter_path}"
    return own(service, method, path, headers, body, *rest)


def describe_images(request, own=ecr._describe_images):
    """ECR answers for a missing image with an error, and not with an empty list."""
    for image in request.get("imageIds", []):
        if not ecr._find_image(request["repositoryName"], image):
            return error_response_json("ImageNotFoundException", "No such image", 400)
    return own(request)


def layers(request):
    return ecr._layer_blobs.setdefault(request["repositoryName"], {})


def initiate_layer_upload(request):
    upload = str(uuid.uuid4())
    ecr._uploads.setdefault(request["repositoryName"], {})[upload] = bytearray()
    return json_response({"uploadId": upload, "partSize": PART_SIZE})


def upload_layer_part(request):
    received = ecr._uploads[request["repositoryName"]][request["uploadId"]]
    part = base64.b64decode(request["layerPartBlob"])
    place = (len(received), len(received) + len(part) - 1)
    if (request["partFirstByte"], request["partLastByte"]) != place:
        return error_response_json("InvalidLayerPartException", "The part is out of place", 400)
    received += part
    return json_response({"lastByteReceived": place[1]})


def complete_layer_upload(request):
    blob = bytes(ecr._uploads[request["repositoryName"]].pop(request["uploadId"]))
    digest = ecr._content_digest(blob)
    if [digest] != request["layerDigests"]:
        return error_response_json("InvalidLayerException", "The digest does not match", 400)
    layers(request)[digest] = blob
    return json_response({"layerDigest": digest})


def batch_check_layer_availability(request):
    states = {True: "AVAILABLE", False: "UNAVAILABLE"}
    found = [
        {"layerDigest": digest, "layerAvailability": states[digest in layers(request)]}
        for digest in request["layerDigests"]
    ]
    return json_response({"layers": found, "failures": []})


def get_download_url_for_layer(request):
    """ministack's own address is at amazonaws.com."""
    blob = base64.b64encode(layers(request)[request["layerDigest"]]).decode()
    return json_response({"downloadUrl": f"data:application/octet-stream;base64,{blob}"})


def lambda_event(*arguments, own=apigateway_v1._build_lambda_event_v1, **options):
    """API Gateway names the caller's key in the event, where the method requires one."""
    event = own(*arguments, **options)
    resource, method, headers = arguments[3], event["httpMethod"], arguments[6]
    methods = resource["resourceMethods"]
    if (methods.get(method) or methods["ANY"]).get("apiKeyRequired"):
        key = apigateway_v1._resolve_api_key(apigateway_v1._api_key_from_request(headers))
        event["requestContext"]["identity"]["apiKeyId"] = key["id"]
    return event


async def gateway_request(method, path, headers, body, query, own=apigateway_v1.handle_request):
    """Adds GetUsage, for one key and today."""
    match path.strip("/").split("/"):
        case ["usageplans", plan, "usage"]:
            key = query["keyId"] if isinstance(query["keyId"], str) else query["keyId"][0]
            used, _ = apigateway_v1._quota_state.get((plan, key), (0, None))
            limit = int(apigateway_v1._usage_plans[plan]["quota"]["limit"])
            return json_response({"values": {key: [[used, limit - used]]}})
    return await own(method, path, headers, body, query)


def drain_log(worker, own=lambda_runtime.Worker._drain_stderr_bounded, **waits):
    """On a busy machine, ministack's few milliseconds miss an invocation's last lines."""
    quiet = 0.5 if "Teardown" in worker.func_name else 0.05
    return own(worker, first_line_wait=1, idle_confirm=quiet, hard_cap=5)


def kill_workers(workers, own=lambda_runtime.kill_workers):
    """Lambda lets an invocation finish when its function is updated, and ministack kills it."""

    def kill_when_done(worker):
        while worker.in_use:
            time.sleep(0.05)
        own([worker])

    busy = [worker for worker in workers if worker and worker.in_use]
    own([worker for worker in workers if worker not in busy])
    for worker in busy:
        threading.Thread(target=kill_when_done, args=(worker,), daemon=True).start()


def register_session(access_key, session, own=sts.register_session):
    ROLES[access_key] = session["Arn"].split("/")[1]
    own(access_key, session)


def role_of(access_key):
    return ROLES.get(access_key)


def age_stacks(seconds):
    def age(record, key):
        earlier = datetime.fromisoformat(record[key]) - timedelta(seconds=seconds)
        record[key] = earlier.isoformat(timespec="milliseconds").replace("+00:00", "Z")

    for stack in cloudformation._stacks.values():
        for key in {"CreationTime", "LastUpdatedTime"} & stack.keys():
            age(stack, key)
    for events in cloudformation._stack_events.values():
        for event in events:
            age(event, "Timestamp")


def fire_schedules():
    eventbridge._rule_last_fired.update(dict.fromkeys(eventbridge._rules._data, 0))
    eventbridge._tick_scheduled_rules()


if __name__ == "__main__":
    add_sagemaker("Model", ("PrimaryContainer", "ExecutionRoleArn", "EnableNetworkIsolation"))
    add_sagemaker("EndpointConfig", ("ProductionVariants",))
    add_sagemaker("Endpoint", ("EndpointName",))
    # The tests call back while they make a resource, so it must not hold the event loop.
    blocks = stacks._runs_on_worker_thread
    stacks._runs_on_worker_thread = lambda kind: "SageMaker" in kind or blocks(kind)
    codebuild._container_for_build = lambda build_id: None
    codebuild.EXECUTE_BUILDS = True
    codebuild._execute_build = execute_build
    iam_actions.extract_resource_arn = resource_arn
    gateway_access.install()
    apigateway_v1._build_lambda_event_v1 = lambda_event
    apigateway_v1.handle_request = gateway_request
    lambda_runtime.Worker._drain_stderr_bounded = drain_log
    lambda_runtime.kill_workers = kill_workers
    sts.register_session = register_session
    ecr._describe_images = describe_images
    ecr._initiate_layer_upload = initiate_layer_upload
    ecr._upload_layer_part = upload_layer_part
    ecr._complete_layer_upload = complete_layer_upload
    ecr._batch_check_layer_availability = batch_check_layer_availability
    ecr._get_download_url_for_layer = get_download_url_for_layer
    # A schedule fires only when a test says so, which leaves no race with the real clock.
    eventbridge.start_scheduler = lambda: None
    rpc.Server([credentials, role_of, age_stacks, fire_schedules], int(os.environ["CONTROL_PORT"]))
    app.main()
