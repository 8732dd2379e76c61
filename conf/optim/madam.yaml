name: madam
