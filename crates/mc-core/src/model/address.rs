use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::InvalidValue;

/// IPv4 or IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpFamily {
    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv6() { Self::V6 } else { Self::V4 }
    }

    /// The spelling of `addressType` and `ipFamilies`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl FromStr for IpFamily {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "IPv4" => Ok(Self::V4),
            "IPv6" => Ok(Self::V6),
            _ => Err(InvalidValue::new(text, "IPv4 or IPv6")),
        }
    }
}

/// An IP address that an EndpointSlice accepts. It displays as it was written, because
/// registries derive ids from the spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    ip: IpAddr,
    /// The text as it was written, if that differs from the canonical form.
    spelling: Option<Box<str>>,
}

impl Address {
    /// The address itself.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// The family that the address belongs to.
    pub fn family(&self) -> IpFamily {
        IpFamily::of(self.ip)
    }
}

impl FromStr for Address {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let ip: IpAddr = text.parse().map_err(|_| InvalidValue::new(text, "an IP address"))?;
        let spelling = (ip.is_ipv6() && ip.to_string() != text).then(|| text.into());
        Ok(Self { spelling, ..ip.try_into()? })
    }
}

impl TryFrom<IpAddr> for Address {
    type Error = InvalidValue;

    fn try_from(ip: IpAddr) -> Result<Self, InvalidValue> {
        // One such address would make the API server refuse its whole slice.
        let refused = match ip {
            IpAddr::V4(ip) => ip.is_link_local() || ip.octets().starts_with(&[224, 0, 0]),
            IpAddr::V6(ip) => {
                ip.is_unicast_link_local()
                    || ip.segments()[0] & 0xff0f == 0xff02
                    || ip.to_ipv4_mapped().is_some()
            }
        };
        if refused || ip.is_loopback() || ip.is_unspecified() {
            return Err(InvalidValue::new(ip, "an address that a pod can have"));
        }
        Ok(Self { ip, spelling: None })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.spelling {
            Some(spelling) => f.write_str(spelling),
            None => self.ip.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_keeps_its_spelling_and_knows_its_family() {
        for (text, family) in [("10.0.0.1", IpFamily::V4), ("2001:0DB8::0001", IpFamily::V6)] {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.to_string().as_str(), address.family()), (text, family));
        }
    }

    #[test]
    fn addresses_that_no_slice_can_hold_are_refused() {
        let refused = "web 10.0.0 010.0.0.1 0.0.0.0 127.0.0.1 169.254.1.1 224.0.0.1 \
                       :: ::1 fe80::1 ff02::1 ::ffff:10.0.0.1";
        for text in refused.split(' ') {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
