//! The socket on which a node listens to the other nodes of a job.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use nix::ifaddrs::getifaddrs;

use sstage_base::message::{Context, Problem, Result, shown};

/// On the first free one of `ports`, where 0 is any. With no `interface`, on all addresses.
pub fn listen(interface: Option<&str>, ports: RangeInclusive<u16>) -> Result<TcpListener> {
    let hosts = match interface {
        Some(name) => vec![address_of(name)?],
        None => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
    };
    let on_ports = |host| ports.clone().map(move |port| SocketAddr::new(host, port));
    let choices: Vec<SocketAddr> = hosts.into_iter().flat_map(on_ports).collect();
    let doing = format!("listen on a port from {} to {}", ports.start(), ports.end());
    TcpListener::bind(&*choices)
        .doing(&doing)
        .map_err(|problem| problem.hint("an admin must widen or move [exchange] ports"))
}

/// IPv4 comes first. A link-local address would mean nothing to another node.
fn address_of(interface: &str) -> Result<IpAddr> {
    let own =
        getifaddrs().doing("list the interfaces")?.filter(|one| one.interface_name == interface);
    let addresses = own.filter_map(|one| {
        let address = one.address?;
        let v6 =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))
    });
    addresses.min().ok_or_else(|| {
        Problem::new(format!("this node has no interface {} with an address", shown(interface)))
            .hint("an admin must set [exchange] interface to one that `ip -brief address` shows")
    })
}
