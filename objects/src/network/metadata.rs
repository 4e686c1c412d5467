//! Keeps requests from the clouds' metadata addresses, which hand out the node's own identity.
//!
//! No library is set up to ask there unless the site allows it. This also stops a URL, an endpoint
//! or a redirect that leads there.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use crate::failure::Failure;
use sstage_base::message::Problem;

const ADDRESSES: [IpAddr; 7] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    // Amazon's, for containers.
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 2)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    // Alibaba's.
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    // Amazon's and Google's.
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

fn is_metadata(address: IpAddr) -> bool {
    ADDRESSES.contains(&address.to_canonical())
}

pub fn is_named_by(url: &reqwest::Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']', '.']);
    host == "metadata.google.internal" || host.parse().is_ok_and(is_metadata)
}

pub fn forbidden(host: &str) -> Failure {
    Problem::new(format!("{host} is the cloud's metadata address, which this site keeps closed"))
        .hint("use credentials of your own, or ask for objects.instance_credentials to be set")
        .into()
}

pub struct Resolver {
    pub may_ask_metadata: bool,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let may_ask_metadata = self.may_ask_metadata;
        Box::pin(async move {
            let found: Vec<SocketAddr> =
                tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if !may_ask_metadata && found.iter().any(|address| is_metadata(address.ip())) {
                return Err(forbidden(name.as_str()).into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_known_however_it_is_written() {
        let is_named = |host| is_named_by(&format!("http://{host}/").parse().unwrap());
        for host in [
            "169.254.169.254:80",
            "0xa9fea9fe",
            "[::ffff:169.254.169.254]",
            "[fd00:ec2::254]",
            "Metadata.Google.Internal.",
        ] {
            assert!(is_named(host), "{host}");
        }
        assert!(!is_named("127.0.0.1") && !is_named("metadata.example.org"));
    }
}
