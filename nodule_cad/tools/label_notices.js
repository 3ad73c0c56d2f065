// OHIF says only that a model has run or failed. This shows the server's warnings, or its reason for a refusal.
(() => {
  document.cookie = `MONAILABEL_SERVER_URL=${location.origin}/; path=/`;  // By itself it asks port 8000.
  const banner = Object.assign(document.createElement("p"), {id: "nodule-cad-notice", role: "alert", title: "Click to close"});
  banner.style = "position: fixed; inset: 3.5rem 20% auto; z-index: 9999; padding: .6rem 1rem; background: #fff6e0; color: #1b2430";
  banner.onclick = () => banner.remove();

  async function noticeOf(request) {
    if (request.status !== 200) return (await new Response(request.response).json()).detail;
    return decodeURIComponent(request.getResponseHeader("Nodule-CAD-Warnings"));
  }

  const open = XMLHttpRequest.prototype.open;
  XMLHttpRequest.prototype.open = function (method, address, ...others) {
    if (String(address).includes("/infer/")) {
      banner.remove();
      this.addEventListener("load", async () => {
        banner.textContent = await noticeOf(this);
        if (banner.textContent) document.body.append(banner);
      });
    }
    return open.call(this, method, address, ...others);
  };
})();
