//! Loopback ports that no other lab will take.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};

use anyhow::{Result, bail};

/// A free TCP port. Holding the UDP port of the same number reserves it among labs in all
/// processes, also while the server that uses it restarts.
pub(crate) struct Port {
    number: u16,
    _reservation: UdpSocket,
}

impl Port {
    pub(crate) fn reserve() -> Result<Self> {
        for _ in 0..1000 {
            // Below the range from which the kernel numbers outgoing connections.
            let number = fastrand::u16(15_000..30_000);
            if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, number))
                && TcpListener::bind((Ipv4Addr::LOCALHOST, number)).is_ok()
            {
                return Ok(Self { number, _reservation: reservation });
            }
        }
        bail!("found no free loopback port")
    }

    pub(crate) fn number(&self) -> u16 {
        self.number
    }

    pub(crate) fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
