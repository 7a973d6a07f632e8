"""Putting an endpoint's network interfaces in a VPC of the user's."""

from collections.abc import Sequence
from typing import TypedDict

from aws_cdk import aws_ec2 as ec2
from constructs import Construct

from sagetext.contract.errors import SagetextError
from sagetext.infra.endpoint.role import EndpointRole


class Network(TypedDict):
    subnets: list[str]
    security_group_ids: list[str]


def join_vpc(
    scope: Construct,
    role: EndpointRole,
    vpc: ec2.IVpc | None,
    subnets: ec2.SubnetSelection | None,
    groups: Sequence[ec2.ISecurityGroup] | None,
) -> Network | None:
    if vpc is None:
        if subnets or groups:
            raise SagetextError("vpc_subnets and security_groups need a vpc.")
        return None
    wanted = subnets or ec2.SubnetSelection()
    selected = vpc.select_subnets(
        availability_zones=wanted.availability_zones,
        one_per_az=wanted.one_per_az,
        subnet_filters=wanted.subnet_filters,
        subnet_group_name=wanted.subnet_group_name,
        subnets=wanted.subnets,
        subnet_type=wanted.subnet_type,
    )
    if len(set(selected.availability_zones)) < 2 and not selected.is_pending_lookup:
        raise SagetextError(
            "SageMaker needs subnets in two availability zones or more. Widen vpc_subnets."
        )
    groups = groups or [ec2.SecurityGroup(scope, "SecurityGroup", vpc=vpc)]
    role.allow_network_interfaces()
    role.dependencies += [selected.internet_connectivity_established, *groups]
    return Network(
        subnets=selected.subnet_ids,
        security_group_ids=[group.security_group_id for group in groups],
    )
