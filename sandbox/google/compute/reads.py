"""The parts of a project that are only read: places, quota, machine types and the network."""

from sandbox.engine.controls import Json
from sandbox.google import places
from sandbox.google.compute import quota
from sandbox.google.compute.catalog import (
    LINK,
    aggregated,
    check_region,
    check_zone,
    listing,
)
from sandbox.google.compute.instances import Instances
from sandbox.google.context import NETWORKS, Context
from sandbox.google.errors import not_found
from sandbox.google.machines import MACHINE_TYPES, MachineType
from sandbox.google.rest import Call, serves
from sandbox.google.values import PROJECT_NUMBER


class Reads:
    def __init__(self, context: Context, instances: Instances) -> None:
        self._context = context
        self._instances = instances

    @serves("v1", "compute.projects.get")
    def get_project(self, call: Call, project: str) -> Json:
        quotas = quota.project_wide(self._instances.of(project), self._context.faults)
        return {"kind": "compute#project", "id": PROJECT_NUMBER, "name": project, "quotas": quotas}

    @serves("v1", "compute.regions.get")
    def get_region(self, call: Call, project: str, region: str) -> Json:
        check_region(region)
        zones = (zone for zone in places.ZONES if places.region_of(zone) == region)
        return {
            "kind": "compute#region",
            "name": region,
            "status": "UP",
            "zones": [f"{LINK}projects/{project}/zones/{zone}" for zone in zones],
            "quotas": quota.regional(self._instances.of(project), region, self._context.faults),
        }

    @serves("v1", "compute.regions.list")
    def list_regions(self, call: Call, project: str) -> Json:
        regions = [self.get_region(call, project, region) for region in places.REGIONS]
        return listing(call, "region", regions)

    @serves("v1", "compute.zones.list")
    def list_zones(self, call: Call, project: str) -> Json:
        zones = [
            {"name": zone, "status": "UP", "region": _region_link(project, places.region_of(zone))}
            for zone in places.ZONES
        ]
        return listing(call, "zone", zones)

    @serves("v1", "compute.machineTypes.get")
    def get_machine_type(self, call: Call, project: str, zone: str, name: str) -> Json:
        check_zone(zone)
        return _named(call, name, _machine_types(zone))

    @serves("v1", "compute.machineTypes.aggregatedList", "compute.machineTypes.list")
    def all_machine_types(self, call: Call, project: str) -> Json:
        machines = [machine for zone in places.ZONES for machine in _machine_types(zone)]
        return aggregated(call, "machineType", "zone", machines)

    @serves("v1", "compute.networks.get")
    def get_network(self, call: Call, project: str, name: str) -> Json:
        return _named(call, name, self._networks(project))

    @serves("v1", "compute.networks.list")
    def list_networks(self, call: Call, project: str) -> Json:
        return listing(call, "network", self._networks(project))

    @serves("v1", "compute.subnetworks.get")
    def get_subnet(self, call: Call, project: str, region: str, name: str) -> Json:
        return _named(call, name, self._subnets(project, [region]))

    @serves("v1", "compute.subnetworks.list")
    def list_subnets(self, call: Call, project: str, region: str) -> Json:
        return listing(call, "subnetwork", self._subnets(project, [region]))

    @serves("v1", "compute.subnetworks.aggregatedList", "compute.subnetworks.list")
    def all_subnets(self, call: Call, project: str) -> Json:
        return aggregated(call, "subnetwork", "region", self._subnets(project, places.REGIONS))

    @serves("v1", "compute.routers.get")
    def get_router(self, call: Call, project: str, region: str, name: str) -> Json:
        return _named(call, name, self._routers(project, [region]))

    @serves("v1", "compute.routers.list")
    def list_routers(self, call: Call, project: str, region: str) -> Json:
        return listing(call, "router", self._routers(project, [region]))

    @serves("v1", "compute.routers.aggregatedList", "compute.routers.list")
    def all_routers(self, call: Call, project: str) -> Json:
        return aggregated(call, "router", "region", self._routers(project, places.REGIONS))

    @serves("v1", "compute.firewalls.get")
    def get_firewall(self, call: Call, project: str, name: str) -> Json:
        return _named(call, name, self._firewalls(project))

    @serves("v1", "compute.firewalls.list")
    def list_firewalls(self, call: Call, project: str) -> Json:
        return listing(call, "firewall", self._firewalls(project))

    def _networks(self, project: str) -> list[Json]:
        subnets = self._subnets(project, places.REGIONS)
        return [
            {
                "name": name,
                "selfLink": _network_link(project, name),
                "subnetworks": [each["selfLink"] for each in subnets if each["name"] == name],
            }
            for name in filter(self._context.has_network, NETWORKS)
        ]

    def _subnets(self, project: str, regions: list[str]) -> list[Json]:
        return [
            {
                "name": name,
                "network": _network_link(project, name),
                "region": _region_link(project, region),
                "ipCidrRange": f"{places.subnet_prefix(region)}.0.0/20",
                "privateIpGoogleAccess": True,
                "selfLink": f"{_region_link(project, region)}/subnetworks/{name}",
            }
            for name, region in self._connected(regions)
        ]

    def _routers(self, project: str, regions: list[str]) -> list[Json]:
        nat = {
            "natIpAllocateOption": "AUTO_ONLY",
            "sourceSubnetworkIpRangesToNat": "ALL_SUBNETWORKS_ALL_IP_RANGES",
        }
        without_nat = self._context.faults.missing_nat
        return [
            {
                "name": name,
                "network": _network_link(project, name),
                "region": _region_link(project, region),
                "nats": [] if region in without_nat else [{"name": name, **nat}],
            }
            for name, region in self._connected(regions)
        ]

    def _firewalls(self, project: str) -> list[Json]:
        if self._context.faults.missing_firewall:
            return []
        internal = {
            "priority": 65534,
            "sourceRanges": ["10.128.0.0/9"],
            "allowed": [{"IPProtocol": "tcp", "ports": ["0-65535"]}],
        }
        tunnel = {
            "priority": 1000,
            "sourceRanges": ["35.235.240.0/20"],
            "targetTags": ["gemma-ops-server"],
            "allowed": [{"IPProtocol": "tcp", "ports": ["8000"]}],
        }
        return [
            {
                "name": f"{network}-{name}",
                "network": _network_link(project, network),
                "direction": "INGRESS",
                **rule,
            }
            for network in filter(self._context.has_network, NETWORKS)
            for name, rule in (("allow-internal", internal), ("from-tunnel", tunnel))
        ]

    def _connected(self, regions: list[str]) -> list[tuple[str, str]]:
        """Each network, with each of these regions in which it has a subnet."""
        for region in regions:
            check_region(region)
        has_subnet = self._context.has_subnet
        return [(name, each) for name in NETWORKS for each in regions if has_subnet(name, each)]


def _machine_types(zone: str) -> list[Json]:
    return [
        {
            "name": machine.name,
            "zone": zone,
            "guestCpus": machine.cpus,
            "memoryMb": machine.memory_gib * 1024,
            "accelerators": [_accelerator(machine)] if machine.gpus else [],
        }
        for machine in MACHINE_TYPES.values()
        if machine.is_in(zone)
    ]


def _accelerator(machine: MachineType) -> Json:
    return {"guestAcceleratorType": machine.accelerator, "guestAcceleratorCount": machine.gpus}


def _named(call: Call, name: str, items: list[Json]) -> Json:
    for item in items:
        if item["name"] == name:
            return item
    raise not_found(call.path.removeprefix("/compute/v1/"))


def _network_link(project: str, name: str) -> str:
    return f"{LINK}projects/{project}/global/networks/{name}"


def _region_link(project: str, region: str) -> str:
    return f"{LINK}projects/{project}/regions/{region}"
